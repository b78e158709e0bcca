import os

# Set before gcsfs, s3fs or torch_xla is imported, so that none looks for a cloud metadata server.
os.environ.update(
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    TPU_SKIP_MDS_QUERY="1",
)
