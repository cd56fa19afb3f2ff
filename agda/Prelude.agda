{-# OPTIONS --cubical --safe #-}
-- Paths, lists and truth values, from Agda's built-in modules alone.
module Prelude where

open import Agda.Primitive public using (Level) renaming (Set to Type)
open import Agda.Primitive.Cubical public
  renaming (primIMin to _∧_; primIMax to _∨_; primINeg to ~_; primHComp to hcomp; primTransp to transp)
open import Agda.Builtin.Cubical.Path public
open import Agda.Builtin.Bool public
open import Agda.Builtin.List public
open import Agda.Builtin.Nat public
open import Agda.Builtin.Sigma public
open import Agda.Builtin.Unit public

private variable
  ℓ ℓ′ : Level
  A B : Type ℓ
  x y z : A

infixr 30 _∙_
infixr 6 _&&_
infixr 5 _++_ _×_
infix 3 ¬_

refl : x ≡ x
refl {x = x} _ = x

sym : x ≡ y → y ≡ x
sym p i = p (~ i)

_∙_ : x ≡ y → y ≡ z → x ≡ z
_∙_ {x = x} p q i = hcomp (λ { j (i = i0) → x ; j (i = i1) → q j }) (p i)

cong : (f : A → B) → x ≡ y → f x ≡ f y
cong f p i = f (p i)

subst : (P : A → Type ℓ) → x ≡ y → P x → P y
subst P p = transp (λ i → P (p i)) i0

-- What holds of refl holds of every path from the same point.
along : (P : (y : A) → x ≡ y → Type ℓ) → P x refl → (p : x ≡ y) → P y p
along P start p = transp (λ i → P (p i) (λ j → p (i ∧ j))) i0 start

∙-refl : (p : x ≡ y) → p ∙ refl ≡ p
∙-refl {x = x} {y = y} p k i = hcomp (λ { j (i = i0) → x ; j (i = i1) → y ; j (k = i1) → p i }) (p i)

refl-∙ : (p : x ≡ y) → refl ∙ p ≡ p
refl-∙ = along (λ _ p → refl ∙ p ≡ p) (∙-refl refl)

∙-sym : (p : x ≡ y) → p ∙ sym p ≡ refl
∙-sym = along (λ _ p → p ∙ sym p ≡ refl) (∙-refl refl)

∙-assoc : {w : A} (p : w ≡ x) (q : x ≡ y) (r : y ≡ z) → (p ∙ q) ∙ r ≡ p ∙ (q ∙ r)
∙-assoc p q = along (λ _ r → (p ∙ q) ∙ r ≡ p ∙ (q ∙ r)) (∙-refl (p ∙ q) ∙ cong (p ∙_) (sym (∙-refl q)))

data ⊥ : Type where

¬_ : Type ℓ → Type ℓ
¬ A = A → ⊥

absurd : ⊥ → A
absurd ()

_×_ : Type → Type → Type
A × B = Σ A λ _ → B

True : Bool → Type
True true = ⊤
True false = ⊥

not : Bool → Bool
not true = false
not false = true

_&&_ : Bool → Bool → Bool
true && q = q
false && _ = false

both : (p : Bool) {q : Bool} → True (p && q) → True p × True q
both true holds = tt , holds

true≢false : ¬ true ≡ false
true≢false p = subst True p tt

_++_ : List A → List A → List A
[] ++ ys = ys
(x ∷ xs) ++ ys = x ∷ xs ++ ys

++-assoc : (xs ys zs : List A) → (xs ++ ys) ++ zs ≡ xs ++ ys ++ zs
++-assoc [] ys zs = refl
++-assoc (x ∷ xs) ys zs = cong (x ∷_) (++-assoc xs ys zs)

map : (A → B) → List A → List B
map f [] = []
map f (x ∷ xs) = f x ∷ map f xs

foldl : (B → A → B) → B → List A → B
foldl step state [] = state
foldl step state (x ∷ xs) = foldl step (step state x) xs

foldr : (A → B → B) → B → List A → B
foldr step end [] = end
foldr step end (x ∷ xs) = step x (foldr step end xs)

-- Entry n of a list, or the default past its end.
entry : A → List A → Nat → A
entry default [] _ = default
entry default (x ∷ xs) zero = x
entry default (x ∷ xs) (suc n) = entry default xs n
