"""What the rewrites share: axes, channels, selections, and ways to edit a layer."""
