"""Every private torch API that fxlab relies on, and its differences between torch 2.11 and 2.14."""
