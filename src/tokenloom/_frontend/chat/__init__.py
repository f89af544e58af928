"""Chat without a transport: messages become a prompt, and generated text becomes a reply."""

from tokenloom._frontend.chat.chat import Chat, Turn
from tokenloom._frontend.chat.conversation import Conversation
from tokenloom._frontend.chat.reply import Reply, ReplyParser
from tokenloom._frontend.chat.tool_parser import ToolCallPiece

__all__ = ["Chat", "Conversation", "Reply", "ReplyParser", "ToolCallPiece", "Turn"]
