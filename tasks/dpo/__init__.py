"""Direct preference optimization (DPO) on pairs of a chosen and a rejected answer."""
