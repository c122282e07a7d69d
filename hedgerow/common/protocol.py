"""The names inside the Flower messages between a server and its clients."""

# Raised when a server and a client of different releases could misread each other.
VERSION = 1

ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"

ROUND = "server-round"
LEARNING_RATE = "lr"
SETTINGS = "settings"
PROTOCOL = "protocol"
CLIENT = "client"
SAMPLES = "num-examples"
LOSS = "loss"
ACCURACY = "accuracy"

# What a reply's arrays are. One that does not say carries weights.
KIND = "kind"
WEIGHTS = "weights"
DELTA = "delta"
# In place of the arrays: what the stages made of the update.
PAYLOAD = "payload"

# Beside the arrays, in either direction: the statistics outside them, and what the server remembers for this client.
STATISTICS = "statistics"
MEMORY = "memory"
BROADCAST = "broadcast"

# Under compression: the mark of the request's model. In place of its arrays: the mark of an earlier one, the steps from
# there, and the running statistics. A client that holds another model replies with that one's mark alone.
MARK = "mark"
HOLDS = "holds-mark"
STEPS = "steps"
RUNNING = "running"

# The digest of the model's constants; what a client says if its own differ; a piece of them, and where it starts.
CONSTANTS_DIGEST = "constants-digest"
LACKS_CONSTANTS = "this client's model has other frozen weights or buffers than the server's"
CONSTANTS = "constants"
CONSTANTS_OFFSET = "constants-offset"

# From the wiretap: a request for an attacker's honest update; a piece of its knowledge, and where that piece starts.
HONESTLY = "honestly"
KNOWLEDGE = "knowledge"
KNOWLEDGE_OFFSET = "knowledge-offset"
# Whether an attacker is to attack in this round; and the attack's memory, which it hands back.
ATTACKING = "attacking"
ATTACK_MEMORY = "attack-memory"
ATTACHMENTS = (STATISTICS, MEMORY, ATTACK_MEMORY, PAYLOAD)

# For sites with tables: whether to keep the held-out rows out of training.
HOLD_OUT = "hold-out"
# A digest of how the server turned its own copy of a table into features and classes.
PREPARATION = "preparation"

# Flower's message types.
TRAIN = "train"
EVALUATE = "evaluate"
QUERY = "query"

MAX_REQUEST_BYTES = 2**30
