"""The pytest plugin: golden runs that are stored beside the tests. docs/how-to/ci.md shows its use."""
