from djlab.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY  # noqa: F401

DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
TENANT_APPS = ["django.contrib.contenttypes", "django_celery_results"]
INSTALLED_APPS = SHARED_APPS = ["django_tenants", "tenants", *TENANT_APPS]
TENANT_MODEL, TENANT_DOMAIN_MODEL = "tenants.Client", "tenants.Domain"
USE_TZ, TIME_ZONE = False, "America/Los_Angeles"
