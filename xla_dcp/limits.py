"""Limits far above real use. Past them, a save or a read is refused before it costs much."""

MAX_DIMENSIONS = 32
MAX_NESTING = 100
MAX_CHUNKS = 100_000_000
MAX_TENSOR_BYTES = 400 * 10**12  # About all that so many chunks can hold.
MAX_ELEMENTS = 1 << 56
MAX_HEADER_BYTES = 256 << 20
MAX_TABLE_BYTES = 4 << 30
MAX_STOCK_METADATA_BYTES = 2 << 30
MAX_BLOCK_BYTES = 16 << 20
MAX_FRAME_BYTES = 1 << 20
# Views may share their data, but a checkpoint that declares far more than it holds is damaged.
MAX_EXPANSION, FREE_EXPANSION_BYTES = 64, 64 << 20
MAX_LAYOUT_TILES = 4_000_000
MAX_RULES_BYTES = 16 << 20
