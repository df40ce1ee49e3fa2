"""The manage.py of a site with Django's own apps: `application.py PORT DATABASE ARGUMENTS...`."""

import sys

import pymysql
from django.conf import settings
from django.core.management import execute_from_command_line

APPS = ["auth", "contenttypes", "sessions", "sites", "flatpages", "redirects"]

if __name__ == "__main__":
    port, database, *arguments = sys.argv[1:]
    pymysql.install_as_MySQLdb()
    server = {"HOST": "127.0.0.1", "PORT": port, "USER": "root", "NAME": database}
    session = {"init_command": "SET sql_mode = 'STRICT_TRANS_TABLES'"}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.mysql", "OPTIONS": session, **server}},
        INSTALLED_APPS=[f"django.contrib.{name}" for name in APPS],
        SECRET_KEY="unused",
    )
    execute_from_command_line(["manage.py", *arguments])
