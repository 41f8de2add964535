"""What a process does because the script also runs in others."""
