"""The soak of certificate renewal."""
