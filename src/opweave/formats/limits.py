"""What readers refuse, so that a damaged or hostile file cannot take the machine. docs/formats.md lists these."""

MAX_FILE_BYTES = 4 * 2**30  # After unpacking.
MAX_EXPANSION = 500  # Real traces pack 10 to 100 to 1; zeros pack 1,000 to 1.
FREE_EXPANSION_BYTES = 64 * 2**20  # Below this size any ratio is accepted.
MAX_NESTING = 100
MAX_OPS = 5_000_000
MAX_CLUSTER_BYTES = 16 * 2**20
MAX_DEVICES = 4096
MAX_QUANTITY = 1e18  # Seconds or bytes.
MAX_SEQUENCE_LENGTH = 2**24
