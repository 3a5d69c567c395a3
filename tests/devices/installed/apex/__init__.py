"""As much of Apex as makes megatron-core take its optimizer."""
