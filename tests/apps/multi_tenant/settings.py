from apps.django_results.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY  # noqa: F401

DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
TENANT_APPS = ["django.contrib.contenttypes", "django_celery_results"]
INSTALLED_APPS = SHARED_APPS = ["django_tenants", "apps.multi_tenant", *TENANT_APPS]
TENANT_MODEL, TENANT_DOMAIN_MODEL = "multi_tenant.Client", "multi_tenant.Domain"
USE_TZ, TIME_ZONE = False, "America/Los_Angeles"
