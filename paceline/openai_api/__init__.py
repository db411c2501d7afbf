"""OpenAI's request and response formats, free of any web framework. Shared by the server and by batch jobs."""
