"""Builds small Flows whose methods record that they ran."""

from crewai.flow import Flow, listen, router, start


def step(name, result=None, ran=None):
    def method(self):
        if ran is not None:
            ran.append(name)
        return result

    method.__name__ = name
    return method


def flow_of(**methods):
    return type(Flow)("Sample", (Flow,), {"__module__": __name__, **methods})


def flow(**specs):
    """A method is None for a start, a condition, or a condition and a router's label or code."""
    methods = {}
    for name, spec in specs.items():
        if spec is None:
            methods[name] = start()(step(name))
        elif isinstance(spec, tuple):
            condition, result = spec
            methods[name] = router(condition)(result if callable(result) else step(name, result))
        else:
            methods[name] = listen(spec)(step(name))
    return flow_of(**methods)
