"""The most that one call may ask for. They bound what one caller can cost the others."""

MAX_SAMPLES = 128  # `n`
MAX_CHOICES = 4096  # prompts in a batch times their `n`
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 128
MAX_LOGPROB_TOKEN_IDS = 1024
MAX_GRAMMAR_CHARACTERS = 256 << 10
# What prompts report is held and sent whole. Both count over all of a call's replies.
MAX_PROMPT_LOGPROBS = 4 << 20  # positions, times the top and chosen tokens for each
MAX_PROMPT_STATE_NUMBERS = 16 << 20  # positions, times the hidden size
MAX_TEXT_CHARACTERS = 8 << 20
MAX_NAME_CHARACTERS = 1024  # a rid, a session id, a cache salt
MAX_CUSTOM_PARAMS_DEPTH = 32

MAX_SESSIONS = 1024
MAX_SESSION_TURNS = 1024
MAX_SESSION_TOKENS = 256 << 10  # over all of a session's turns, each counted with its history
DEFAULT_SESSION_TIMEOUT = 3600.0  # seconds unused
MAX_SESSION_TIMEOUT = 7 * 24 * 3600.0
