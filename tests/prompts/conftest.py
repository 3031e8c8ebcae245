from importlib.util import find_spec

collect_ignore = [] if find_spec("langchain_core") else ["test_model.py"]
