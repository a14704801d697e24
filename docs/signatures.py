"""Shows each attack with the signature that users call, which its decorator gives it."""

import griffe


class PublicSignatures(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if not any(one.callable_path.endswith("registry.attack") for one in func.decorators):
            return
        shared = ("model", None), ("x", None), ("y", "None"), ("eps", "None")
        kind = griffe.ParameterKind
        norm = griffe.dynamic_import(func.path).__kwdefaults__["norm"]
        func.parameters = griffe.Parameters(
            *(griffe.Parameter(n, default=d, kind=kind.positional_or_keyword) for n, d in shared),
            griffe.Parameter("norm", default=repr(norm), kind=kind.keyword_only),
            *list(func.parameters)[1:],
            griffe.Parameter("options", kind=kind.var_keyword),
        )
