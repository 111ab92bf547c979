"""OpenAI's Chat Completions API, as a translation to and from `chat.Conversation`."""
