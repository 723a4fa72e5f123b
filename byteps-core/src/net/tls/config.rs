//! The settings of TLS 1.3, and this process's throwaway key.
//!
//! The key names no one, so a caller accepts any. What proves who is at the other end is the handshake of
//! `wire::handshake`, whose proofs cover a value that only this TLS session's two ends know.

use std::io;
use std::sync::{Arc, OnceLock};

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::cipher_suite;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, DigitallySignedStruct, Error, ServerConfig, SignatureScheme};

pub(super) struct Configs {
    pub caller: Arc<ClientConfig>,
    pub listener: Arc<ServerConfig>,
}

/// Returns this process's settings, which are made at the first call.
pub(super) fn configs() -> io::Result<&'static Configs> {
    static CONFIGS: OnceLock<Result<Configs, Error>> = OnceLock::new();
    let made = CONFIGS.get_or_init(make).as_ref();
    made.map_err(|cause| io::Error::other(format!("TLS cannot be set up: {cause}")))
}

fn make() -> Result<Configs, Error> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds in seconds")]
    let defaults = rustls::crypto::ring::default_provider();
    let provider = Arc::new(CryptoProvider {
        cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..defaults
    });
    let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));
    let mut caller = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    caller.resumption = Resumption::disabled();

    let key = Arc::new(new_key(&provider)?);
    let mut listener = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    listener.session_storage = Arc::new(NoServerSessionStorage {});
    listener.send_tls13_tickets = 0;
    Ok(Configs { caller: caller.into(), listener: listener.into() })
}

/// Makes a key that is sent bare, without a certificate (RFC 7250).
fn new_key(provider: &CryptoProvider) -> Result<CertifiedKey, Error> {
    let pair = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new());
    let pair = pair.map_err(|_| Error::FailedToGetRandomBytes)?;
    let private = PrivatePkcs8KeyDer::from(pair.as_ref().to_vec());
    let key = provider.key_provider.load_private_key(private.into())?;
    let public =
        key.public_key().ok_or_else(|| Error::General("a key has no public half".into()))?;
    Ok(CertifiedKey::new(vec![public.to_vec().into()], key))
}

/// Accepts any key whose holder can sign with it.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = key.as_ref().into();
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
