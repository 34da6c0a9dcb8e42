"""The step in which `fuse` runs elementwise JAX. It has no public function."""
