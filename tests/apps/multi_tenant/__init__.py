"""A Django project with django-tenants, whose times are local and west of UTC."""
