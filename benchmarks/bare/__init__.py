"""The baselines: training loops that use each library directly, with the settings that its documentation gives."""
