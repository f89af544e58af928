"""Chat without a transport: messages become a prompt, and generated text becomes a reply."""

from tokenloom._frontend.chat.chat import Chat
from tokenloom._frontend.chat.conversation import Conversation
from tokenloom._frontend.chat.events import PreparedChat
from tokenloom._frontend.chat.reply_parser import Reply, ReplyParser
from tokenloom._frontend.chat.tool_parser import ToolCallPiece

__all__ = ["Chat", "Conversation", "PreparedChat", "Reply", "ReplyParser", "ToolCallPiece"]
