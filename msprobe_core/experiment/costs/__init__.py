"""What each module's error costs the outputs, and which modules to keep as in the golden model."""
