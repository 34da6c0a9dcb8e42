"""Plans: the steps of one native call, their memory, and their encoding for ffi/plan/."""
