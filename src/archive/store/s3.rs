//! The client for an S3 bucket, set up from the environment as the AWS tools are.

use std::{env, path::PathBuf};

use configparser::ini::Ini;
use object_store::{
    Error, Result, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key},
};

/// Few, so that a store that is down is soon known to be. The whole task is tried again anyway.
const RETRIES: usize = 3;

pub fn connect(bucket: &str) -> Result<AmazonS3> {
    std::sync::Arc::unwrap_or_clone(crate::upstream::tls::provider()).install_default().ok();
    let mut builder = with_profile(AmazonS3Builder::from_env())?;
    // An http:// endpoint is a deliberate choice, so it needs no second setting.
    let endpoint = builder.get_config_value(&Key::S3Endpoint).or(builder.get_config_value(&Key::Endpoint));
    if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
        builder = builder.with_allow_http(true);
    }
    let retry = RetryConfig { max_retries: RETRIES, ..RetryConfig::default() };
    builder.with_bucket_name(bucket).with_retry(retry).build()
}

/// One of the files in `~/.aws`; empty if it cannot be read.
fn shared_file(variable: &str, name: &str) -> Ini {
    let path = env::var_os(variable).map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".aws").join(name)));
    let mut file = Ini::new_cs();
    path.map(|path| file.load(path));
    file
}

/// Fills in the keys and the region from a profile, which `object_store` does not read.
fn with_profile(mut builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
    let is_set = |builder: &AmazonS3Builder, key| builder.get_config_value(&key).is_some();
    let chosen = env::var("AWS_PROFILE").ok();
    let profile = chosen.as_deref().unwrap_or("default");
    let credentials = shared_file("AWS_SHARED_CREDENTIALS_FILE", "credentials");
    let config = shared_file("AWS_CONFIG_FILE", "config");
    let section = if profile == "default" { profile.to_owned() } else { format!("profile {profile}") };
    let setting = |name| credentials.get(profile, name).or_else(|| config.get(&section, name));
    let mut wanted = vec![(Key::Region, "region")];
    if !is_set(&builder, Key::AccessKeyId) && !is_set(&builder, Key::WebIdentityTokenFile) {
        if chosen.is_some() && setting("aws_access_key_id").is_none() {
            let advice = "has no access key; export one with `aws configure export-credentials`";
            return Err(Error::Generic { store: "S3", source: format!("the AWS profile {profile} {advice}").into() });
        }
        wanted.extend([
            (Key::AccessKeyId, "aws_access_key_id"),
            (Key::SecretAccessKey, "aws_secret_access_key"),
            (Key::Token, "aws_session_token"),
        ]);
    }
    for (key, name) in wanted {
        if let Some(value) = setting(name).filter(|_| !is_set(&builder, key)) {
            builder = builder.with_config(key, value);
        }
    }
    Ok(builder)
}
