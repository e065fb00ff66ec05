"""`TrainerMonitorV2`: the monitor's sampling behind the second interface of mindstudio-probe."""
