from moorage.checks.pages import by_code, manual  # TRANSITIONAL

__all__ = ["by_code", "manual"]
