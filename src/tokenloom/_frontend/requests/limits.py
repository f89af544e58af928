"""The most that one caller may ask for, which bounds what it costs the others. See docs/limits.md."""

MAX_CONNECTIONS = 8192  # on each port
MAX_HEAD_BYTES = 64 << 10  # the URL and the headers
MAX_BODY_BYTES = 32 << 20
MAX_UPLOAD_BYTES = 256 << 30  # a body of tensors, which goes to a file
MAX_PIPELINED_REQUESTS = 256
# A request that is arriving must end, or grow by this much, in each such time.
ARRIVAL_SECONDS = 30.0
LEAST_ARRIVING_BYTES = MAX_HEAD_BYTES

MAX_JSON_DEPTH = 64  # far beyond any real schema, and far below the recursion limit of whatever reads it
MAX_JSON_ITEMS = 1 << 20  # strings, arrays and objects: the decoder cannot be interrupted while it makes them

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
MAX_REPEATED_BYTES = 256 << 20  # of the grammars, biases and the like that each reply gets a copy of
MAX_REPEATED_QUERY = 32 << 20  # characters or ids, counted once for each item that it goes with
MAX_TEXT_CHARACTERS = 8 << 20
MAX_NAME_CHARACTERS = 1024  # a rid, a session id, a cache salt
MAX_CUSTOM_PARAMS_DEPTH = 32
MAX_ADAPTER_BYTES = 2 << 30

MAX_SESSIONS = 1024
MAX_SESSION_TURNS = 1024
MAX_SESSION_TOKENS = 256 << 10  # over all of a session's turns, each counted with its history
DEFAULT_SESSION_TIMEOUT = 3600.0  # seconds unused
MAX_SESSION_TIMEOUT = 7 * 24 * 3600.0
