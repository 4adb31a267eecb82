from django.db import models


class Note(models.Model):
    case = models.TextField()
    text = models.TextField()

    def __str__(self):
        return self.text
