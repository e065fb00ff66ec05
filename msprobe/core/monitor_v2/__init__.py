"""The paths of mindstudio-probe into its second monitor."""
