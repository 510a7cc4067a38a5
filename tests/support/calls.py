def record_calls(monkeypatch, owner, name):
    """Returns a list that gets the arguments of each call of `owner.name`."""
    calls, original = [], getattr(owner, name)

    def recorded(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, recorded)
    return calls
