import os
import tempfile

# Set before any framework is imported: tests send nothing anywhere.
os.environ.update(
    LANGSMITH_TRACING="false",
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_TRACKING="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    CREWAI_TESTING="true",
    CREWAI_STORAGE_DIR=tempfile.mkdtemp(prefix="deadlockguard-tests-"),
    OTEL_SDK_DISABLED="true",
)
for name in ("REDIS_URL", "DEADLOCKGUARD_REDIS_URL", "DEADLOCKGUARD_STORE"):
    os.environ.pop(name, None)
