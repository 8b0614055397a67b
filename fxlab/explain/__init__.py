"""Why a pattern missed: tolerant alignment finds the site, and torch's matcher checks the account on a copy."""
