"""What people would write instead: each library used directly, with the settings that its own documentation gives."""
