//! AWS's keys: which are in use, and their renewal.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::{AwsCredential, AwsCredentialProvider};
use tokio::sync::SetOnce;

use super::botocore::{Helper, Profile, Report};
use super::failure::Failure;
use super::settings::{Settings, checked, for_stores};
use crate::io::process::lock;
use crate::io::retries::{Outlook, Patience};

/// Keys are renewed half way through their life, but no earlier than this before its end.
const EARLIEST_RENEWAL: Duration = Duration::from_secs(600);
/// After a run that brought no new keys. It doubles.
const FIRST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(16);
/// The helper itself gives up after 30 s.
const LONGEST_RUN: Duration = Duration::from_secs(45);
const KEY_VARIABLES: [&str; 3] =
    ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];

/// What each login last found, so that forked workers need not ask again. Nothing waits for the
/// lock: after a fork, its holder may not exist.
static INHERITED: Mutex<BTreeMap<u128, Arc<Found>>> = Mutex::new(BTreeMap::new());

pub(super) enum Given {
    Unsigned,
    Options(AwsCredential),
    Environment(AwsCredential),
    Nothing,
}

struct Found {
    profile: Profile,
    keys: Arc<AwsCredential>,
    /// When to renew them, and when they expire. A wall clock also counts a machine's sleep.
    times: Option<(SystemTime, SystemTime)>,
}

type Outcome = Result<Arc<Found>, Failure>;

#[derive(Default)]
struct State {
    found: Option<Arc<Found>>,
    /// The run under way. One that brought nothing new stays a while, and answers for the helper.
    run: Option<Arc<SetOnce<Outcome>>>,
    rest: Duration,
}

pub(super) struct Login {
    digest: u128,
    given: Given,
    helper: Option<Helper>,
    /// The stores' variables at the opening.
    environment: BTreeMap<String, String>,
    state: Mutex<State>,
}

impl Login {
    pub fn new(settings: &Settings, given: Given, helper: Option<Helper>) -> Self {
        let (digest, environment) = (settings.digest, for_stores(&settings.variables));
        let login = Self { digest, given, helper, environment, state: Mutex::default() };
        let inherited = INHERITED.try_lock().ok().and_then(|all| all.get(&digest).cloned());
        let plain = || login.helper.is_none().then(|| login.found(Report::default()).ok())?;
        lock(&login.state).found = inherited.or_else(plain);
        login
    }

    pub async fn signer(self: Arc<Self>) -> Result<Signer, Failure> {
        let (found, now) = (lock(&self.state).found.clone(), SystemTime::now());
        let found = match found.map(|found| (found.times, found)) {
            Some((Some((renewal, expiry)), found)) if (renewal..expiry).contains(&now) => {
                self.run();
                found
            }
            Some((times, found)) if times.is_none_or(|(_, expiry)| now < expiry) => found,
            _ => self.run().wait().await.clone()?,
        };
        Ok(Signer { login: self, found })
    }

    /// All who want keys share one run, which goes on though they stop waiting.
    fn run(self: &Arc<Self>) -> Arc<SetOnce<Outcome>> {
        let mut state = lock(&self.state);
        let start = || {
            let run = Arc::new(SetOnce::new());
            tokio::spawn(self.clone().renew(run.clone()));
            run
        };
        state.run.get_or_insert_with(start).clone()
    }

    async fn renew(self: Arc<Self>, run: Arc<SetOnce<Outcome>>) {
        let login = self.clone();
        let report = tokio::task::spawn_blocking(move || login.helper.as_ref()?.report());
        let report = tokio::time::timeout(LONGEST_RUN, report).await;
        let silent =
            || Failure::Keys("botocore's process gave no answer".into(), Outlook::Doubtful);
        let report = report.ok().and_then(Result::ok).flatten().ok_or_else(silent);
        let mut outcome = report.and_then(|report| self.found(report));
        let rest = {
            let mut state = lock(&self.state);
            let is_in_vain = match (&mut outcome, &state.found) {
                // What has worked may work again, as when somebody signs in anew.
                (Err(Failure::Keys(_, outlook @ Outlook::Lasting)), Some(_)) => {
                    *outlook = Outlook::Doubtful;
                    true
                }
                (Err(failure), _) => failure.outlook() != Outlook::Lasting,
                (Ok(new), old) => old.as_ref().is_some_and(|old| old.keys == new.keys),
            };
            outcome.iter().for_each(|found| self.keep(&mut state, found.clone()));
            state.rest = (state.rest * 2).clamp(FIRST_REST, LONGEST_REST) * u32::from(is_in_vain);
            state.run.take_if(|_| !is_in_vain);
            state.rest
        };
        let _ = run.set(outcome);
        tokio::time::sleep(rest).await;
        lock(&self.state).run.take_if(|latest| Arc::ptr_eq(latest, &run));
    }

    fn keep(&self, state: &mut State, found: Arc<Found>) {
        if let Ok(mut all) = INHERITED.try_lock() {
            all.insert(self.digest, found.clone());
        }
        state.found = Some(found);
    }

    fn found(&self, Report { profile, keys, expiry, error }: Report) -> Outcome {
        if let Some((cause, outlook)) = error {
            return Err(Failure::Keys(cause, outlook));
        }
        let (key_id, secret_key, token) = match &self.given {
            Given::Options(own) | Given::Environment(own) => {
                (own.key_id.clone(), own.secret_key.clone(), own.token.clone())
            }
            _ => keys.unwrap_or_default(),
        };
        let expiry =
            expiry.and_then(|at| UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(at).ok()?));
        let times = expiry.map(|expiry| {
            let life = expiry.duration_since(SystemTime::now()).unwrap_or_default();
            // At random, or a thousand ranks would all ask at once.
            let earliest = EARLIEST_RENEWAL.mul_f64(0.5 + fastrand::f64() / 2.0);
            (expiry - earliest.min(life / 2), expiry)
        });
        Ok(Arc::new(Found { profile, keys: usable(key_id, secret_key, token)?, times }))
    }

    /// The keys that the environment has now, unless it has been set for another store since.
    fn keys_in_environment(&self) -> Option<Arc<AwsCredential>> {
        let mut now = for_stores(&std::env::vars_os().collect::<Vec<_>>());
        let [key_id, secret_key, token] = KEY_VARIABLES.map(|name| now.remove(name));
        let is_of_place =
            |(name, _): &(&String, &String)| name.contains("endpoint") || name.contains("region");
        let is_same =
            now.iter().filter(is_of_place).eq(self.environment.iter().filter(is_of_place));
        usable(key_id?, secret_key?, token).ok().filter(|_| is_same)
    }
}

fn usable(
    key_id: String,
    secret_key: String,
    token: Option<String>,
) -> Result<Arc<AwsCredential>, Failure> {
    for text in [&key_id, &secret_key].into_iter().chain(&token) {
        checked("one of AWS's keys", text)?;
    }
    Ok(Arc::new(AwsCredential {
        key_id,
        secret_key,
        token: token.filter(|token| !token.is_empty()),
    }))
}

/// A login, and what it had found when a request began.
pub(super) struct Signer {
    login: Arc<Login>,
    found: Arc<Found>,
}

impl Signer {
    pub fn profile(&self) -> &Profile {
        &self.found.profile
    }

    pub fn provider(&self) -> AwsCredentialProvider {
        self.login.clone()
    }

    /// What a refusal comes to. Keys may be replaced with no expiry given, so a read `may_renew`
    /// them once. More would never end where access is denied, and each run brings new keys.
    pub async fn after_refusal(
        self,
        refusal: Failure,
        may_renew: bool,
        patience: Patience,
    ) -> Failure {
        let (login, used) = (&self.login, &self.found);
        match login.given {
            Given::Unsigned => return refusal,
            Given::Options(_) => return refusal.of_keys("storage_options", Outlook::Lasting),
            Given::Environment(_) => {
                let Some(keys) = login.keys_in_environment().filter(|keys| *keys != used.keys)
                else {
                    return refusal.of_keys(
                        "AWS_ACCESS_KEY_ID, which wins over AWS_PROFILE",
                        Outlook::Lasting,
                    );
                };
                let found = Found { profile: used.profile.clone(), keys, times: None };
                login.keep(&mut lock(&login.state), Arc::new(found));
                return Failure::OldKeys;
            }
            Given::Nothing => {}
        }
        // Whatever writes the keys' file may be late, so expired keys are waited out.
        let has_expired = refusal.is_expiry()
            || used.times.is_some_and(|(_, expiry)| expiry <= SystemTime::now() + FIRST_REST)
            || (refusal.is_of_unknown_keys() && patience == Patience::InRun);
        if may_renew || has_expired {
            let newer = lock(&login.state).found.clone().filter(|latest| latest.keys != used.keys);
            let latest = match newer {
                Some(newer) => Ok(newer),
                None => login.run().wait().await.clone(),
            };
            match latest {
                Ok(latest) if may_renew && latest.keys != used.keys => return Failure::OldKeys,
                Ok(_) => {}
                Err(failure) => return failure,
            }
        }
        let outlook = if has_expired { Outlook::Doubtful } else { Outlook::Lasting };
        refusal.of_keys(&format!("AWS's profile {}, or a role", used.profile.name), outlook)
    }
}

#[async_trait]
impl CredentialProvider for Login {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let keys = lock(&self.state).found.as_ref().map(|found| found.keys.clone());
        keys.ok_or_else(|| object_store::Error::Generic { store: "S3", source: "no keys".into() })
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Login")
    }
}

#[cfg(unix)]
#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use super::*;
    use crate::testing::{settings, wait};

    /// It has the key "old", whose time for renewal has come, and a helper that prints `report`.
    fn due(report: &str) -> Arc<Login> {
        let command = ["/bin/echo", "shardeck", report].map(OsString::from).into();
        let (helper, settings) =
            (Helper { command, variables: Vec::new() }, settings(&[("for", report)], &[]));
        let login = Arc::new(Login::new(&settings.unwrap(), Given::Nothing, Some(helper)));
        let keys = usable("old".into(), "secret".into(), None).ok().unwrap();
        let times = Some((UNIX_EPOCH, SystemTime::now() + EARLIEST_RENEWAL));
        lock(&login.state).found =
            Some(Arc::new(Found { profile: Profile::default(), keys, times }));
        login
    }

    /// The keys that sign as a renewal begins, and once it has ended.
    fn keys_around_a_renewal(login: Arc<Login>) -> [String; 2] {
        let key = || async { login.clone().signer().await.ok().unwrap().found.keys.key_id.clone() };
        let both = async {
            let before = key().await;
            let run = lock(&login.state).run.clone();
            if let Some(run) = run {
                run.wait().await;
            }
            Ok([before, key().await])
        };
        wait(both).unwrap()
    }

    #[test]
    fn keys_are_renewed_before_they_expire_and_no_read_waits_for_that() {
        let login = due(r#"{"keys": ["new", "secret", null], "expiry": 4e9}"#);
        assert_eq!(keys_around_a_renewal(login), ["old", "new"]);
    }

    #[test]
    fn keys_that_still_hold_outlast_a_failed_renewal() {
        let login = due(r#"{"error": ["an outage", "lasting"]}"#);
        assert_eq!(keys_around_a_renewal(login), ["old", "old"]);
    }
}
