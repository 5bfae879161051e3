"""What one worker is made of, and the plain data that every layer shares. Internal."""
