"""No failwell setting says where the journal is."""

import os
from urllib.parse import urlsplit

_url = urlsplit(os.environ["DJANGO_LAB_DATABASE"])

if _url.scheme == "sqlite":
    _database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": _url.path,
        # Without these, django-celery-results' own writes find the file locked.
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30},
    }
else:
    _database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _url.path.lstrip("/"),
        "USER": _url.username,
        "HOST": _url.hostname,
        "PORT": _url.port,
    }
if _url.scheme.startswith("mysql"):
    import pymysql

    pymysql.install_as_MySQLdb()
    _database["ENGINE"] = "django.db.backends.mysql"

DATABASES = {"default": _database}
INSTALLED_APPS = ["django_celery_results", "apps.django_results"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
SECRET_KEY = "for tests"
USE_TZ = True
