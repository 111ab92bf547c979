"""An HTTP server with OpenAI's, Anthropic's and TensorRT-LLM's routes. Nothing else imports FastAPI or uvicorn.

A request for text passes through three kinds of thread:

    event loop       request_log.py     opens the request's `Exchange`, and logs it at the end
                     middleware.py      checks the API key, and the body's size and shape
                     parsing_route.py   parses the body into a class of a protocol.py; a large one on a worker thread
                     routes.py          makes a handler for it
                     handler.py         `handle` asks service.py to admit the request's sequences
    worker thread    handler.py         `_enqueue` tokenises, and calls `PyExecutor.enqueue_requests`
    executor thread  response_queue.py  `_post` passes each `ExecutorResponse` to the event loop
    event loop       the handler        writes the responses as one JSON reply, or as server-sent events

A *sequence* is one sample of one prompt, and so one `ExecutorRequest`. A *choice* is a sequence as the reply shows it.

Each of the three APIs for conversations has a folder. It translates a body into a `Conversation`, and the parts of a
reply into its own JSON; chat_turn.py does all that lies between.

    GenerationHandler (handler.py)
        ChoicesHandler (choices_handler.py)   completion_handler.py, chat_completions/
        PartsHandler (parts_handler.py)       responses/, messages/
"""
