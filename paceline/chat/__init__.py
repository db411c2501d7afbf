"""Tool calls and reasoning: what they add to a conversation's prompt and grammar, and reading them from the reply."""
