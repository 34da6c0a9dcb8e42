"""What `mul_mat`, `mul_mat_id`, `fp8_matmul` and `moe` share."""
