"""Running the operations on operands that are split across a mesh."""
