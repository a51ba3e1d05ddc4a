"""What a run of any algorithm needs: settings, devices, its folder, checkpoints and logs."""
