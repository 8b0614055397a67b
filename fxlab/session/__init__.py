"""Running compilers: recording someone else's, and capturing once to replay fxlab's own."""
