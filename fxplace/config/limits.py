"""Bounds, far above real use, past which fxplace refuses instead of grinding on."""

MAX_FILE_BYTES = 16 * 2**20
MAX_GRAPH_NODES = 200_000
MAX_MICROBATCHES = 4_096
