"""What differs between chips: number formats, accepted operators, files and engines."""
