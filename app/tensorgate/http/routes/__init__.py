"""The routes of each protocol, and their OpenAPI description."""
