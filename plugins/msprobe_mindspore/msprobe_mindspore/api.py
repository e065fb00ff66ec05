"""What `msprobe.mindspore` exports for recording."""
