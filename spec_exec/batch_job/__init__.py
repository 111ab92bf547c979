"""The work behind `spec-exec batch`: a file of requests becomes a file of results, in a run that can be resumed.

    ../request_file.py   reads the input's lines
    settings.py          holds the defaults that the command line gives them
    identity.py          says which input, model and settings a result belongs to
    result_file.py       appends results, and finds out which lines an earlier run has done
    bodies.py            turns a line into the body of an HTTP request
    runner.py            sends those to the server's application, inside this process

Only the last two import torch, so a wrong output file is refused at once.
"""
