{-# OPTIONS --cubical --safe #-}
-- Paths between finite types that permute their elements. Families made of them show that loops differ.
module Covers where

open import Agda.Builtin.Cubical.Glue
open import Prelude

Preimage : {A : Type} → (A → A) → A → Type
Preimage {A} f y = Σ A λ x → f x ≡ y

-- A path along which transport is the involution f. On a finite type, each case of both hypotheses is refl.
swapping : {A : Type} (f : A → A) (twice : ∀ x → f (f x) ≡ x)
  → (∀ x → _≡_ {A = Preimage f (f x)} (f (f x) , twice (f x)) (x , refl)) → A ≡ A
swapping {A} f twice coherent i =
  primGlue A {φ = i ∨ ~ i} (λ _ → A) λ { (i = i0) → f , invertible ; (i = i1) → pathToEquiv (λ _ → A) }
  where
  invertible : isEquiv f
  invertible .equiv-proof y = (f y , twice y) , λ (x , p) →
    along (λ y p → _≡_ {A = Preimage f y} (f y , twice y) (x , p)) (coherent x) p

flipping : Bool ≡ Bool
flipping = swapping not twice λ { true → refl ; false → refl }
  where
  twice : ∀ x → not (not x) ≡ x
  twice true = refl
  twice false = refl

data Three : Type where
  first second third : Three

isFirst : Three → Bool
isFirst first = true
isFirst _ = false

swap₁₂ swap₂₃ : Three → Three
swap₁₂ first = second
swap₁₂ second = first
swap₁₂ third = third
swap₂₃ first = first
swap₂₃ second = third
swap₂₃ third = second

twice₁₂ : ∀ x → swap₁₂ (swap₁₂ x) ≡ x
twice₁₂ first = refl
twice₁₂ second = refl
twice₁₂ third = refl

twice₂₃ : ∀ x → swap₂₃ (swap₂₃ x) ≡ x
twice₂₃ first = refl
twice₂₃ second = refl
twice₂₃ third = refl

swapping₁₂ swapping₂₃ : Three ≡ Three
swapping₁₂ = swapping swap₁₂ twice₁₂ λ { first → refl ; second → refl ; third → refl }
swapping₂₃ = swapping swap₂₃ twice₂₃ λ { first → refl ; second → refl ; third → refl }
