"""Token data: from files to the samples of each update."""
