"""A process that reports, resumes and cancels on request, one line of JSON each way."""

import json
import os
import sys

import failwell
from upgrade.shop import build


def spool_folder(app):
    """Private names, but those of the release, which never change."""
    from failwell.actions.site import Site

    return str(Site.of(app).journal.spool._folder(create=True))


def act(app, action, *args, refusable=False, **options):
    if action == "source":
        return failwell.__file__
    if action == "spool_folder":
        return spool_folder(app)
    if action == "publish":
        return app.signature(*args).apply_async().id
    try:
        answer = getattr(failwell, action)(*args, app=app, **options)
    except failwell.CannotResume as refusal:
        if not refusable:
            raise
        return str(refusal)
    except failwell.UnknownRun:
        if action != "report":
            raise
        return None
    return answer.as_dict() if action == "report" else None


if __name__ == "__main__":
    app = build(**json.loads(os.environ["SHOP"]))
    for line in sys.stdin:
        args, options = json.loads(line)
        print(json.dumps(act(app, *args, **options)), flush=True)
