"""What is known of each operator: its names in each framework, its arguments and its numerical traits."""
