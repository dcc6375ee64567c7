"""Limits on one request. They size the device's buffers and bound the work that a caller can ask for."""

BACKGROUND = 2**31 - 1  # the last priority. Such requests get only the capacity that others leave idle.
WEIGHTS = (0.001, 1000.0)  # the least and the greatest that a tenant can have
MAX_SAMPLES = 128
MAX_LOGPROBS = 20
MAX_LOGIT_BIAS_ENTRIES = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 1024
MAX_STOP_TOKEN_IDS = 64
MAX_NAME_CHARS = 256  # request ids, cache salts and model names
MAX_PROMPT_CHARS = 8 * 2**20  # a text prompt, or all the text of a chat
MAX_MESSAGES = 10_000
MAX_NESTING = 32  # levels of lists and objects in a chat
MAX_GRAMMAR_CHARS = 2**20  # a schema, a regex or a grammar, or all the choices
MAX_GRAMMAR_RULES = 2000  # llguidance recurses along a chain of rules, and its time grows with the square
MAX_SCHEMA_NESTING = 100
MAX_CHOICES = 10_000
MAX_REPLY_ENTRIES = 1_000_000  # tokens and log-probabilities in one reply; so many fit one gRPC message
MAX_IMAGES = 64  # in one request
MAX_IMAGE_BYTES = 20 * 2**20  # of all their files
